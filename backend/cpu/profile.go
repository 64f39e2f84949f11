package cpu

import (
	"time"

	"github.com/fusegraph/fusegraph/backend"
	"github.com/fusegraph/fusegraph/backend/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/philox"
)

func (e *executable) Profile(args []backend.Arg, random philox.State) ([]backend.Lap, error) {
	steps, laps := e.steps, make([]backend.Lap, len(e.steps))
	defer func() { e.steps = steps }()
	e.steps = make(work.Steps, len(steps))
	for i, s := range steps {
		laps[i] = backend.Lap{First: i, Count: 1}
		e.steps[i] = timedStep{s, &laps[i].Time}
	}
	if err := e.Run(args, random); err != nil {
		return nil, err
	}
	return laps, nil
}

type timedStep struct {
	step work.Step
	took *time.Duration
}

func (s timedStep) Run(t *work.Team) error {
	start := time.Now()
	err := s.step.Run(t)
	*s.took = time.Since(start)
	return err
}
