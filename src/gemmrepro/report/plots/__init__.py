"""The report's plots. Matplotlib draws their axes and marks. Their captions and legends are the page's own text."""
