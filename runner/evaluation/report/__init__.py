"""Shows a comparison as a page, a CSV file and terminal tables."""
