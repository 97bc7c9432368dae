# The papers' claims, tested on Flickr8k with two CPU cores; docs/results.md has the outcome. The most
# informative groups come first. Run it from a folder that holds flickr8k/ and coco/.
#
# Compared models take equal steps, and no stage stops early. An epoch of pretraining has half the
# steps of one of cross-entropy, since its batches are twice as large.
settings:
  regions: {preset: detr}
  graph: {labeller: coco80}
  model: {width: 128, feedforward: 512}  # half the configs' own, to afford three seeds
  pretrain: {epochs: 0}
  xe: {epochs: 12, lr: 0.002}
  scst: {epochs: 0, temperature: 0.5, samples: 3}
  runtime: {precision: bf16}
groups:
  - name: headline_visrelnet
    about: VisRelNet against the plain Transformer, which has the same decoder; and Up-Down.
    baseline: transformer
    variants:
      - {name: transformer, config: flickr8k_transformer, seeds: [0, 1, 2]}
      - name: visrelnet
        config: &visrelnet flickr8k_visrelnet_transformer
        settings: {pretrain.epochs: 4, xe.epochs: 10}
        seeds: [0, 1, 2]
      - name: updown
        config: flickr8k_updown
        settings: &recurrent {xe.lr: 0.006, model.decoder_dropout: 0.15}

  - name: headline_duplex
    about: >
      DUPLEX is attached to the trained Up-Down, warmed up with cross-entropy, and trained
      self-critically. Its control takes the same extra steps. All seeds start from one Up-Down.
    variants:
      - name: updown_more
        init: updown
        seeds: [0, 1, 2]
        settings: &warm {xe.epochs: 1, xe.lr: 0.001}
        baseline: updown
      - name: duplex
        init: updown
        seeds: [0, 1, 2]
        settings: {<<: *warm, model.duplex.enabled: true}
        baseline: updown_more
      - {name: updown_scst, init: updown_more, settings: &scst {scst.epochs: 8, scst.lr: 0.0004}, baseline: updown_more}
      - {name: duplex_scst, init: duplex, settings: *scst, baseline: updown_scst}

  - name: fusion
    about: DUPLEX's primary path alone, and each rule for joining the two paths.
    baseline: updown_scst
    variants:
      - {name: duplex_fusion, run: duplex_scst, sweep: &rules {search.fusion: [primary, entropy, kl]}}
      - {name: duplex_unmasked, run: duplex_scst, search: {mask_draft: false}}

  - name: draft_context
    about: In its warm-up, DUPLEX's second path reads the greedy draft, as it does at inference.
    baseline: updown_more
    variants:
      - name: duplex_draft
        init: updown
        settings: {<<: *warm, model.duplex: {enabled: true, context: draft}}

  - name: branches
    about: VisRelNet with a third of the steps, and one change at a time.
    baseline: dma
    variants:
      - {name: dma, config: *visrelnet, settings: &third {pretrain.epochs: 2, xe.epochs: 3}}
      - {name: explicit, config: *visrelnet, settings: {xe.epochs: 4, model.encoder: explicit}}
      - {name: implicit, config: *visrelnet, settings: {<<: *third, model.encoder: implicit}}
      - {name: added, config: *visrelnet, settings: {<<: *third, model.mix: add}}
      - {name: not_pretrained, config: *visrelnet, settings: {xe.epochs: 4}}
      - {name: lstm_decoder, config: flickr8k_visrelnet_lstm, settings: {<<: [*third, *recurrent]}}

  - name: duplex_on_visrelnet
    about: The same for VisRelNet, with fewer steps.
    variants:
      - name: visrelnet_scst
        init: visrelnet
        seeds: [0]
        settings: &brief {xe.epochs: 1, xe.lr: 0.0005, scst.epochs: 2}
        baseline: visrelnet
      - name: visrelnet_duplex
        init: visrelnet
        seeds: [0]
        settings: {<<: *brief, model.duplex.enabled: true}
        baseline: visrelnet_scst
      - {name: visrelnet_fusion, run: visrelnet_duplex, sweep: *rules, baseline: visrelnet_scst}

  - name: edges
    about: Edge labels shuffled.
    variants:
      - {name: visrelnet_shuffled, run: visrelnet, perturb: {shuffle_labels: true}}
      - {name: explicit_shuffled, run: explicit, perturb: {shuffle_labels: true}}

  - name: beam
    variants:
      - {name: visrelnet_beam, run: visrelnet, seeds: [0], sweep: &beams {search.beam_size: [1, 2, 3, 4, 5]}}
      - {name: duplex_beam, run: duplex_scst, seeds: [0], sweep: *beams}

  - name: boxes
    about: Boxes moved and graphs rebuilt. The baselines read no positions, so this cannot affect them.
    variants:
      - {name: visrelnet_boxes, run: visrelnet, seeds: [0], sweep: &boxes {perturb.boxes: [0, 0.1, 0.2, 0.3, 0.4]}}
      - {name: explicit_boxes, run: explicit, sweep: *boxes}

  - name: noise
    about: Features noised.
    variants:
      - name: updown_noise
        run: updown_scst
        seeds: [0]
        sweep: &noise {perturb.features: [0, 0.1, 0.2, 0.3, 0.4, 0.5]}
      - {name: duplex_noise, run: duplex_scst, seeds: [0], sweep: *noise}
      - {name: visrelnet_noise, run: visrelnet, seeds: [0], sweep: *noise}

  - name: transfer
    about: Trained on Flickr8k, and scored on all the COCO photos.
    variants:
      - name: transformer_coco
        run: transformer
        data: &coco
          - {captions: coco/captions_train.json, photos: coco/images, store: stores/coco}
          - {captions: coco/captions_test.json, photos: coco/images, store: stores/coco}
      - {name: visrelnet_coco, run: visrelnet, data: *coco, baseline: transformer_coco}
      - {name: updown_coco, run: updown_scst, data: *coco}
      - {name: duplex_coco, run: duplex_scst, data: *coco, baseline: updown_coco}
