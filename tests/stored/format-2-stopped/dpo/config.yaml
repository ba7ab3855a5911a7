# A value marked as derived is derived again if a flag changes what it follows from.
out: dpo
eval_every: null
save_every: null
keep_checkpoints: 1
metric: accuracy  # derived
patience: null
select: best  # derived
stop_after: null
resume: false
overwrite: false
track: []
no_packing: false
precision: auto
loss_scale: 65536.0
loss_scale_growth: 2.0
loss_scale_backoff: 0.5
loss_scale_interval: 2000
loss_scale_min: 1.0
loss_scale_max: 4294967296.0
loss_scale_per_loss: false
fp32_outputs: false
device: cpu
micro_batch_size: null
gradient_checkpointing: false
deterministic: false
compile: auto
processes: null
strategy: null
deepspeed_stage: 2
pipeline_stages: 1
pipeline_schedule: 1f1b
tensor_parallel: 1
sync_batch_norm: false
process_timeout: 1800.0
clip: norm
clip_limit: 1.0
clip_norm_type: 2.0
clip_u: null
clip_v: null
clip_dense: null
lr: 0.3
optimizer: sgd
adam_betas:
- 0.9
- 0.999
adam_eps: 1.0e-08
weight_decay: 0.01
schedule: linear
warmup: 0.1
epochs: 2.0
steps: null
batch_size: 8
dropout: null
seed: 0
class_weights: []
method: null
rdrop_alpha: 1.0
r3f_epsilon: 1.0e-05
r3f_lambda: 1.0
ortho_weight: 0.0
teacher: null
teacher_weight: 0.5
teacher_temperature: 2.0
teacher_hidden_weight: null
lora_rank: null
lora_alpha: null
lora_targets: []
model: models/gpt2
allow_pickle: false
quantize: null
save_dtype: fp32
no_merge: false
train: data/pairs.jsonl
eval: []
test: null
glue: null
data: null
holdout: null
max_length: 64
max_target_length: null
windows: false
text:
- prompt
label: chosen
choices:
- chosen
- rejected
task: preference
encoding: null
folds: null
head_init: random  # derived
pooling: stock  # derived
dpo_beta: 0.1  # derived
similarity_temperature: null
