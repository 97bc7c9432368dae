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
    - atop
    - placed on
    - displayed on
    - upon
    in:
    - in a
    - be in
    - inside
    - inside of
    - in the middle of
    - displayed in
    - within
    next to:
    - near
    - by
    - beside
    - adjacent to
    - alongside
    - close to
    behind:
    - at the back of
    in front of:
    - in the front of
    above:
    - over
    - hanging over
    - hanging above
    under:
    - below
    - beneath
    - underneath
    at: []
    with:
    - has
    - have
    - have a
    - with lots of
    - featuring
    filled with:
    - filled with lots of
    - loaded with
    - containing
    - contain
    - contains
    topped with: []
    covered in:
    - covered with
    - covered by
    covering:
    - cover
    surrounded by: []
    around:
    - surrounding
    attached to:
    - attach to
    - mounted on
    - mounted to
    - connected to
    hanging from:
    - hang from
    - hang on
    - hanging on
    leaning on:
    - lean on
    - leaning against
    - against
    growing in:
    - growing on
    wearing:
    - wear
    - wear a
    - wears
    - dressed in
    - has on
    holding:
    - hold
    - holds
    - hold obj
    - holding up
    - holding onto
    - holding on to
    - holding out
    carrying:
    - carry
    - carry obj
    - fetching
    - retrieving
    riding:
    - ride
    - rid
    - riding on
    - riding on top of
    - ride instr
    - skate on
    - skateboard instr
    - surf instr
    - ski instr
    - snowboard instr
    riding in: []
    riding down:
    - riding along
    - riding through
    - skateboarding down
    - snowboarding down
    skiing on:
    - skiing down
    - skiing in
    - skiing across
    - skiing through
    surfing on:
    - surfing
    - surfing in
    driving:
    - drive
    driving on:
    - drive on
    - driving down
    - driving along
    - driving through
    - driving in
    traveling on:
    - traveling down
    - traveling along
    - moving along
    - moving down
    - moving on
    - coming down
    - traveling through
    parked on:
    - park on
    - parked on top of
    - parked along
    - parked on the side of
    - stopped on
    parked in: []
    parked at:
    - stopped at
    parked next to:
    - park next
    - parked near
    - parked by
    - parked beside
    parked in front of:
    - parked outside of
    - parked outside
    pulling into:
    - pulling up to
    docked at:
    - docked in
    floating on:
    - floating in
    - floating on top of
    - sailing on
    - sailing in
    flying:
    - fly
    flying in:
    - flying through
    - flying across
    - soaring through
    flying over:
    - flying above
    taking off from: []
    sitting on:
    - sit on
    - sit instr
    - sitting on top of
    - sitting atop
    - sitting down on
    sitting in:
    - sit in
    - sitting inside
    - sitting inside of
    - sitting down in
    sitting at:
    - sitting around
    - sitting down at
    sitting next to:
    - sit next to
    - sitting by
    - sitting near
    - sitting with
    - sitting beside
    sitting in front of: []
    sitting under:
    - sit under
    - sitting underneath
    perched on:
    - perched on top of
    - perched in
    lying on:
    - lay on
    - laying on
    - lay instr
    - lying on top of
    - lying down on
    lying in:
    - lying down in
    lying next to: []
    sleeping on:
    - sleep on
    - sleeping on top of
    - sleeping in
    standing on:
    - stand on
    - standing on top of
    standing in:
    - stand in
    - standing inside of
    - standing around in
    - standing in the middle of
    standing at:
    - standing around
    standing next to:
    - stand next to
    - standing near
    - standing by
    - standing beside
    standing in front of: []
    standing behind:
    - stand behind
    standing under:
    - stand under
    standing with: []
    waiting at:
    - waiting for
    walking:
    - walk
    walking on:
    - walk on
    walking in: []
    walking down: []
    walking through: []
    walking along: []
    walking past:
    - walk past
    - walking by
    - walking near
    - walking next to
    - walk next to
    - walk beside
    walking with: []
    crossing:
    - walking across
    running on:
    - running down
    - running along
    - running across
    running in: []
    running through: []
    running with: []
    jumping with:
    - jump instr
    jumping over:
    - leaping over
    - jumping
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
    sliding down: []
    swinging on: []
    swimming in:
    - swimming through
    splashing in:
    - splashing through
    grazing in:
    - grazing on
    playing:
    - play
    playing with:
    - play with
    playing in:
    - playing soccer in
    playing on:
    - playing tennis on
    - playing soccer on
    hitting:
    - hit
    - hit obj
    - swinging at
    swinging:
    - hit instr
    throwing:
    - throw obj
    - tossing
    - pitching
    catching:
    - catch obj
    kicking:
    - kick
    - kick obj
    chasing:
    - chasing after
    - running after
    reaching for: []
    looking at:
    - look
    - look obj
    - staring at
    - looking down at
    - looking up at
    - looking into
    looking out:
    - looking out of
    watching:
    - watch
    overlooking: []
    reading:
    - read obj
    using:
    - use
    - work_on_computer instr
    - working on
    - typing on
    talking on:
    - talk_on_phone instr
    talking to:
    - talk
    posing with: []
    eating:
    - eat
    - eat obj
    - biting into
    eating from:
    - eating out of
    eating with:
    - eat instr
    drinking: []
    drinking from:
    - drink instr
    - drinking out of
    preparing:
    - cooking
    - making
    cooking in: []
    cutting:
    - cut obj
    - cutting into
    - cutting up
    - slicing
    cutting with:
    - cut instr
    feeding:
    - feed
    petting: []
    hugging: []
    kissing: []
    biting:
    - chewing on
    touching:
    - touch
    pushing: []
    pulling:
    - pull
    - towing
    boarding: []
    smoking: []
    blowing:
    - blowing out
model:
  width: 192
  dropout: 0.2
  backbone: google/siglip-base-patch16-224
  features: auto
  class_table: false
  head: motifs
  heads: {}
predict:
  threshold: 0.5
  min_salience: 0.05
  balance: 0.35
  box_power: 0.0
  also_blind: false
  any_object: true
xe:
  epochs: 5
  batch_size: 96
  lr: 0.003
  warmup: 0.05
  weight_decay: 0.1
  clip: 1.0
  label_smoothing: 0.0
  decay: null
  patience: null
  accumulate: 1
  min_epochs: 0
  min_gain: 0.0
  background_weight: 0.7
  unknown_rate: 0.08
  jitter: 0.03
  mirror_rate: 0.5
  blind_rate: 0.1
  negatives: 12
runtime:
  precision: bf16
  workers: null
  compile: false
  checkpoint_seconds: 600.0
  tensorboard: false
