# A pretrained language model with LoRA, which reads VisRelNet's encoder. Every value is ours.
text: {min_count: 1}  # it can spell any word
model: {encoder: visrelnet, decoder: lm}
xe: {label_smoothing: 0.0, weight_decay: 0.0, scheduled_sampling: 0.0}
