# A new model from parts, of which only the projector and the new tokens learn, usually from captions.
# For one to eight GPUs of 80 GB.
model:
  vision: OpenGVLab/InternViT-300M-448px-V2_5
  language: Qwen/Qwen2.5-1.5B-Instruct
  freeze: [tower, decoder, embeddings, head]
data:
  packing: true  # many short captions: a step is 32 full rows
  seq_length: 8192
  max_tiles: 6
train:
  epochs: 1
  global_batch_size: 32
optimizer:
  lr: 2.0e-4
run:
  dir: runs/internvl_aligned
