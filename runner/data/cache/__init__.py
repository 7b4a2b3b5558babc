"""Data that is tokenized once and kept on disk."""
