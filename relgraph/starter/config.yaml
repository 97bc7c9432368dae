task: relations
seed: 0
data: []
photos: null
exclude: null
val_share: 0.1
labels:
  classes: null
  predicates:
    'on':
    - on a
    - be on
    - on top of
    - on the top of
    - rest on
    - resting on
    - park on
    - drive on
    - atop
    in:
    - in a
    - be in
    - inside
    - inside of
    next to:
    - near
    - by
    - beside
    - adjacent to
    - on side of
    - on the left of
    - on the right of
    - sleep next to
    - walk next to
    - walking next to
    - walk beside
    - park next
    behind:
    - stand behind
    - standing behind
    - sit behind
    - park behind
    in front of:
    - in the front of
    - posing in front of
    above:
    - over
    under:
    - below
    - beneath
    - underneath
    - stand under
    - sit under
    at: []
    with:
    - has
    - have
    - have a
    wearing:
    - wear
    - wear a
    - dressed in
    holding:
    - hold
    - hold obj
    - holding up
    - holding onto
    - holding on to
    carrying:
    - carry
    - carry obj
    - fetching
    - retrieving
    riding:
    - ride
    - rid
    - riding on
    - ride instr
    - skate on
    - skateboard instr
    - surf instr
    - ski instr
    - snowboard instr
    jumping with:
    - jump instr
    sitting on:
    - sit on
    - sit instr
    standing on:
    - stand on
    - standing on top of
    lying on:
    - lay on
    - sleep on
    - sleeping on
    - lay instr
    looking at:
    - look
    - look obj
    - staring at
    using:
    - use
    - work_on_computer instr
    talking on:
    - talk_on_phone instr
    reading:
    - read obj
    eating:
    - eat
    - eat obj
    eating with:
    - eat instr
    drinking from:
    - drink instr
    cutting:
    - cut obj
    cutting with:
    - cut instr
    hitting:
    - hit
    - hit obj
    swinging:
    - hit instr
    throwing:
    - throw obj
    - tossing
    catching:
    - catch obj
    kicking:
    - kick
    - kick obj
    flying:
    - fly
    playing:
    - play
    playing with:
    - play with
    playing in: []
    playing on: []
    standing in:
    - stand in
    standing in front of: []
    standing next to:
    - stand next to
    - standing near
    - standing by
    - standing beside
    standing with: []
    sitting in:
    - sit in
    sitting at: []
    sitting next to:
    - sit next to
    - sitting by
    - sitting near
    - sitting with
    lying in: []
    leaning on:
    - lean on
    - leaning against
    hanging from:
    - hang from
    - hang on
    - hanging on
    attached to:
    - attach to
    walking:
    - walk
    walking on:
    - walk on
    walking in: []
    walking down: []
    walking through: []
    walking along: []
    walking with: []
    running on: []
    running in: []
    running through: []
    running down: []
    running across: []
    running along: []
    running with: []
    jumping: []
    jumping over:
    - leaping over
    jumping on: []
    jumping in: []
    jumping into: []
    jumping off:
    - jumping off of
    - jumping from
    jumping through: []
    climbing:
    - climbing on
    - climbing up
    - scaling
    sliding down:
    - going down
    swinging on: []
    swimming in: []
    splashing in:
    - splashing through
    riding in: []
    driving:
    - drive
    crossing:
    - walking across
    chasing:
    - chasing after
    - running after
    watching:
    - watch
    overlooking: []
    talking to:
    - talk
    posing with: []
    pushing: []
    pulling:
    - pull
    touching:
    - touch
    petting: []
    feeding:
    - feed
    hugging: []
    kissing: []
    biting:
    - chewing on
    drinking: []
    smoking: []
    blowing: []
    covering:
    - cover
    covered in:
    - covered with
    surrounded by: []
    around: []
    along: []
    through: []
    into: []
    down: []
model:
  width: 192
  dropout: 0.2
  backbone: google/siglip-base-patch16-224
  class_table: false
predict:
  threshold: 0.04
  balance: 0.2
  box_power: 0.5
  also_blind: true
  any_object: true
xe:
  epochs: 8
  batch_size: 64
  lr: 0.003
  warmup: 0.05
  weight_decay: 0.3
  clip: 1.0
  label_smoothing: 0.0
  decay: null
  patience: null
  accumulate: 1
  background_weight: 1.0
  unknown_rate: 0.08
  jitter: 0.03
  mirror_rate: 0.5
  blind_rate: 0.2
  negatives: 256
runtime:
  precision: auto
  workers: null
  compile: false
  checkpoint_seconds: 600.0
  tensorboard: false
