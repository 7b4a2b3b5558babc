"""One file for each objective. A method is found by being here."""
