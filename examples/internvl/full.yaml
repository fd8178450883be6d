# OpenGVLab's recipe for the 2B model, with its frozen tower. For one to eight GPUs of 80 GB.
model:
  path: OpenGVLab/InternVL2-2B
  freeze: [tower]  # to train it too, set model.freeze=[] and model.drop_path=0.1
data:
  seq_length: 4096
  max_tiles: 6
train:
  epochs: 1
  global_batch_size: 128
  micro_batch_size: 4
optimizer:
  lr: 4.0e-5
run:
  dir: runs/internvl_full
