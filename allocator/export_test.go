package allocator

// Parts lets tests serve an allocator with tokens of their own, and look at its parts.
type Parts = parts

func StartParts(config Config) *Parts { return startParts(config.withDefaults(), nil) }

func (p *parts) Drain() { p.drain() }
func (p *parts) Close() { p.close() }
