defaults:
  - schema

name: auto
