"""What every other package builds on: errors, rows and packs, files and signals."""
