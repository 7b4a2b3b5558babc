defaults:
  - schema

path: google/gemma-4-12B-it
