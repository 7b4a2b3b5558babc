defaults:
  - schema

path: google/gemma-2-2b-it
