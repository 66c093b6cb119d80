"""From files to labelled images: readers, folder layouts, downloads and the cache."""
