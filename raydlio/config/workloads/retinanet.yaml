# Object detection: over a million small files, in random order.
workload:
  model: {name: retinanet, type: cnn}
  dataset:
    data_folder: data/retinanet
    format: jpeg
    num_files_train: 1_170_301
    num_samples_per_file: 1
    record_length_bytes: 322_957
  reader: {data_loader: pytorch, read_threads: 8, file_shuffle: seed, sample_shuffle: seed}
  train: {epochs: 8}
  metric: {au: 0.85}
accelerators:
  b200:
    source: 11460d004cc3127ba943a79cdc6fa0d9339eb7f8
    workload:
      reader.batch_size: 24
      train.computation_time: 0.04755
  mi355:
    source: 76f45459b8a0ea67cffff896ae82af96cfcdab6c
    workload:
      reader.batch_size: 32
      train.computation_time: 0.0634
