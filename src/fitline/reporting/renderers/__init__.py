"""One module per output format. Each renderer escapes all text, so that user input never becomes markup."""
