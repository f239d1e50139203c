# The classic model's size in today's design: RoPE, pre-norm RMSNorm, SwiGLU, shared keys and values.
base: lm-classic
model: {position: rope, norm: rmsnorm, ffn: swiglu, kv_heads: 3, bias: false}
