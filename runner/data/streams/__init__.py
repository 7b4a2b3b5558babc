"""Data that is read and tokenized as it is needed."""
