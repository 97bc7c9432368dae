task: relations
seed: 0
data: []
val_share: 0.1
labels:
  classes:
    person:
    - man
    - woman
    - boy
    - girl
    - child
    - player
    - people
    bicycle:
    - bike
    car:
    - vehicle
    motorcycle: []
    airplane:
    - plane
    bus: []
    train: []
    truck:
    - van
    boat: []
    traffic light: []
    fire hydrant:
    - hydrant
    stop sign: []
    parking meter: []
    bench: []
    bird: []
    cat: []
    dog: []
    horse: []
    sheep: []
    cow: []
    elephant: []
    bear: []
    zebra: []
    giraffe: []
    backpack: []
    umbrella: []
    handbag:
    - bag
    tie: []
    suitcase:
    - luggage
    frisbee: []
    skis:
    - ski
    snowboard: []
    sports ball:
    - ball
    kite: []
    baseball bat: []
    baseball glove: []
    skateboard: []
    surfboard: []
    tennis racket: []
    bottle: []
    wine glass: []
    cup: []
    fork: []
    knife: []
    spoon: []
    bowl:
    - plate
    banana: []
    apple: []
    sandwich: []
    orange: []
    broccoli: []
    carrot: []
    hot dog: []
    pizza: []
    donut: []
    cake: []
    chair: []
    couch:
    - sofa
    potted plant:
    - plant
    bed: []
    dining table:
    - table
    - desk
    toilet: []
    tv:
    - monitor
    laptop:
    - computer
    mouse: []
    remote: []
    keyboard: []
    cell phone:
    - phone
    microwave: []
    oven:
    - stove
    toaster: []
    sink: []
    refrigerator: []
    book: []
    clock: []
    vase: []
    scissors: []
    teddy bear: []
    hair drier: []
    toothbrush: []
  predicates:
    'on':
    - on a
    - be on
    - on top of
    - on the top of
    - rest on
    - park on
    - drive on
    in:
    - in a
    - be in
    - inside
    - inside of
    - stand in
    next to:
    - near
    - by
    - beside
    - adjacent to
    - on side of
    - on the left of
    - on the right of
    - sit next to
    - stand next to
    - sleep next to
    - walk next to
    - walk beside
    - park next
    behind:
    - stand behind
    - sit behind
    - park behind
    in front of:
    - in the front of
    above:
    - over
    under:
    - below
    - beneath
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
    holding:
    - hold
    - hold obj
    carrying:
    - carry
    - carry obj
    riding:
    - ride
    - rid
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
    - sit in
    - sit instr
    standing on:
    - stand on
    lying on:
    - lay on
    - sleep on
    - lay instr
    looking at:
    - look
    - watch
    - look obj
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
    catching:
    - catch obj
    kicking:
    - kick
    - kick obj
    flying:
    - fly
model:
  width: 128
  dropout: 0.2
predict:
  threshold: 0.05
  balance: 0.4
xe:
  epochs: 14
  batch_size: 64
  lr: 0.003
  warmup: 0.05
  weight_decay: 0.3
  clip: 1.0
  label_smoothing: 0.0
  background_weight: 1.0
  unknown_rate: 0.08
  jitter: 0.03
  mirror_rate: 0.5
