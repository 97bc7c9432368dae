# The Att2all baseline.
base: flickr8k_updown.yaml
model: {decoder: att2all}
