# A small VisRelNet, for a few thousand photos and a CPU.
task: captioning
