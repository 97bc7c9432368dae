# The papers' three main models, small and with cross-entropy alone; docs/results.md has the outcome.
# Run it from a folder that the config coco_small trains on.
seeds: [0]
settings: {runtime.precision: bf16}
groups:
  - name: models
    about: Equal steps on the same regions.
    baseline: transformer
    variants:
      - {name: transformer, config: coco_small, settings: {model.encoder: transformer}}
      - {name: updown, config: coco_small, settings: {model.encoder: linear, model.decoder: updown}}
      - {name: visrelnet, config: coco_small}

  - name: graph
    about: What the captions owe to the edges' labels.
    variants:
      - {name: visrelnet_labels, run: visrelnet, perturb: {shuffle_labels: true}}
      - {name: steerable, run: starter, data: [{captions: captions_test.json, store: store, split: test}]}
      - {name: steerable_labels, run: steerable, perturb: {shuffle_labels: true}}
