# MOTIFS on VRD. The settings were chosen with `--val_share 0.2`; this trains on all 4,000 images.
task: relations
val_share: 0
model: {class_table: true}  # VRD has few classes, and the table did a little better than text vectors
xe: {batch_size: 64, mirror_rate: 0.5}
