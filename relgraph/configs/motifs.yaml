# MOTIFS with its defaults, for any relation file.
task: relations
