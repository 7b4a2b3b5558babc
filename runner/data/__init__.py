"""From files to a method's rows: read, detect the layout, render, store."""
