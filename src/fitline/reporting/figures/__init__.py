"""The report's figures. Each is drawn by a function from results to a `CaptionedFigure`."""
