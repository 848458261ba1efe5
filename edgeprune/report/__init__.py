"""A build or a study in words, tables and a page."""
