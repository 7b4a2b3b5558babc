defaults:
  - schema

name: none
