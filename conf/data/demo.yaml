defaults:
  - schema

path: builtin:demo
