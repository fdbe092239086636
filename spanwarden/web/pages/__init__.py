"""Server-rendered pages on the admin port, and the HTML report of a suite run."""
