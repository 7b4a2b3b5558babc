"""How the model and its optimizer are spread over processes."""
