"""One reader for each file format. `formats` maps a file's suffix to its reader."""
