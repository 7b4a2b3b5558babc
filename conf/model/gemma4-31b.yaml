defaults:
  - schema

path: google/gemma-4-31B-it
