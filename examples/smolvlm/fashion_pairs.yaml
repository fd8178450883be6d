# What `make example-pairs` trains: DPO, on the adapter that `make example` left.
data:
  max_tiles: 1
  workers: 1
  shuffle: false  # each ten rows have every class once as the chosen answer, and once as the rejected one
train:
  task: preference
  epochs: 1
  global_batch_size: 10
  micro_batch_size: 5
preference:
  loss: dpo
optimizer:
  lr: 2.0e-4
  warmup_steps: 0.125  # 2 of the 16 steps
run:
  dir: runs/smolvlm_fashion_pairs
  eval_first: false  # the model is its own reference then, so every pair is a tie
