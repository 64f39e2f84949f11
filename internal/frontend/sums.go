package frontend

// SetSum makes data the gradient that the next run adds the output to.
func (o *Output) SetSum(data []byte) {
	o.gradient.replaced.Store(false)
	o.BindGradient(data)
}
