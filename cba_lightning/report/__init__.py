"""From run folders to tables, figures and a page. Reads JSON only, and imports no torch."""
