"""Tables, figures and HTML pages, drawn from plain data."""
