defaults:
  - schema

name: packed
