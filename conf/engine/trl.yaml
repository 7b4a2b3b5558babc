defaults:
  - schema

name: trl
