"""What a cache's settings cost a model, and what they save. It needs transformers, and is no part of the interface.

trial = make_trial(ChatTurn.of(tokenizer), language_reference(), tokens=8192)
exact = measure(kvstore.patch(model), trial)
scores = compare(measure(kvstore.patch(model, kv_dtype="rot4"), trial), exact)
"""
