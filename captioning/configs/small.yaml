# A small VisRelNet, for a few thousand photos and a CPU. It is the defaults.
task: captioning
