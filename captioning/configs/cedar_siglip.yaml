# CEDAR on top of SigLIP's own text encoder: the retrieval model that finds the most.
base: cedar_flickr8k.yaml
model: {backbone: {enabled: true}}
rank: {epochs: 3}
