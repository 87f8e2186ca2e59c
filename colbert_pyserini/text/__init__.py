"""Finding and cleaning the text of a record: field names, markup and ligatures."""
