"""From cells to numbers, dates, periods and text."""
