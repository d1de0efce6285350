"""One reader for each format. Each returns a `Sheet` of unparsed cells."""
