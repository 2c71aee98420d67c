from hvrun.torch.elastic.sampler import ElasticSampler
