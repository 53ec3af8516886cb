"""What is done with a finished run: exporting, plotting, filming and collecting datasets."""
