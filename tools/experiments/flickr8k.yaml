# The papers' claims, tested on Flickr8k in about eight hours of two CPU cores. The most informative
# groups come first. Run it from a folder that holds flickr8k/ and coco/.
#
# Before self-critical training, every model takes 2,820 steps: 15 epochs of cross-entropy, or 12
# and 6 of pretraining, whose batches are twice as large. No stage stops early.
settings:
  model: {width: 128, feedforward: 512}  # half the configs' own, to afford three seeds
  pretrain: {epochs: 0}
  xe: {epochs: 15, lr: 0.002}
  scst: {epochs: 0}
  runtime: {precision: bf16}
groups:
  - name: headline_visrelnet
    about: VisRelNet against the plain Transformer, with the same decoder.
    baseline: transformer
    variants:
      - {name: transformer, config: flickr8k_transformer, seeds: [0, 1, 2]}
      - name: visrelnet
        config: flickr8k_visrelnet_transformer
        settings: &pretrained {pretrain.epochs: 6, xe.epochs: 12}
        seeds: [0, 1, 2]

  - name: edges
    about: Does VisRelNet read its edge labels?
    variants:
      - {name: visrelnet_shuffled, run: visrelnet, perturb: {shuffle_labels: true}}

  - name: headline_duplex
    about: >
      DUPLEX against none on Up-Down, after cross-entropy and after self-critical training. Both arms
      keep DUPLEX's share of cross-entropy in the self-critical loss.
    variants:
      - {name: updown, config: flickr8k_updown, seeds: [0, 1, 2]}
      - {name: duplex, config: flickr8k_updown_duplex, seeds: [0, 1, 2], baseline: updown}
      - name: updown_scst
        init: updown
        settings: &scst {scst.epochs: 8, scst.weights.xe: 0.05}
        baseline: updown
      - {name: duplex_scst, init: duplex, settings: *scst, baseline: updown_scst}

  - name: fusion
    about: DUPLEX's primary path alone, and each rule for joining the two paths.
    baseline: updown_scst
    variants:
      - name: duplex_fusion
        run: duplex_scst
        sweep: {search.fusion: [primary, fixed, entropy, kl]}
      - {name: duplex_unmasked, run: duplex_scst, search: {mask_draft: false}}

  - name: branches
    about: Each branch alone, both added, and both mixed by DMA, with the LSTM decoder.
    baseline: updown
    variants:
      - {name: visrelnet_lstm, config: flickr8k_visrelnet_lstm, settings: *pretrained}
      - {name: explicit, config: flickr8k_explicit}
      - {name: implicit, config: flickr8k_implicit, settings: *pretrained}
      - {name: added, config: flickr8k_added, settings: *pretrained}

  - name: mixing
    about: DMA against each branch alone and against adding them; and the LSTM against the Transformer.
    variants:
      - {name: dma_over_explicit, run: visrelnet_lstm, baseline: explicit}
      - {name: dma_over_implicit, run: visrelnet_lstm, baseline: implicit}
      - {name: dma_over_added, run: visrelnet_lstm, baseline: added}
      - {name: lstm_decoder, run: visrelnet_lstm, baseline: visrelnet}

  - name: pretraining
    about: The steps of pretraining, spent on cross-entropy instead.
    baseline: visrelnet
    variants:
      - {name: not_pretrained, config: flickr8k_visrelnet_transformer}

  - name: beam
    variants:
      - {name: visrelnet_beam, run: visrelnet, seeds: [0], sweep: &beams {search.beam_size: [1, 2, 3, 4, 5]}}
      - {name: duplex_beam, run: duplex_scst, seeds: [0], sweep: *beams}

  - name: boxes
    about: Boxes moved and graphs rebuilt. The baselines read no positions, so this cannot affect them.
    variants:
      - {name: visrelnet_boxes, run: visrelnet, seeds: [0], sweep: &boxes {perturb.boxes: [0, 0.1, 0.2, 0.3, 0.4]}}
      - {name: explicit_boxes, run: explicit, sweep: *boxes}
      - {name: explicit_shuffled, run: explicit, perturb: {shuffle_labels: true}}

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

  - name: duplex_on_visrelnet
    about: >
      Self-critical training of VisRelNet. DUPLEX is attached to the trained model and warmed up with
      cross-entropy, and its control takes the same extra steps.
    variants:
      - name: visrelnet_scst
        init: visrelnet
        seeds: [0]
        settings: &more {xe.epochs: 3, xe.lr: 0.0005, scst.epochs: 5, scst.weights.xe: 0.05}
        baseline: visrelnet
      - name: visrelnet_duplex
        init: visrelnet
        seeds: [0]
        settings: {<<: *more, model.duplex.enabled: true}
        baseline: visrelnet_scst
      - name: visrelnet_fusion
        run: visrelnet_duplex
        sweep: {search.fusion: [primary, entropy, kl]}
        baseline: visrelnet_scst

  - name: draft_context
    about: In self-critical training, DUPLEX's second path reads the greedy draft, as it does at inference.
    baseline: duplex_scst
    variants:
      - {name: duplex_draft, init: duplex, seeds: [0], settings: {<<: *scst, model.duplex.context: draft}}
