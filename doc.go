// Package fusegraph runs Gorgonia graphs on fused kernels, on a CUDA GPU or on the CPU.
//
// Call [NewMachine] where you called gorgonia.NewTapeMachine:
//
//	m, err := fusegraph.NewMachine(g)
//	if err != nil {
//		return err
//	}
//	defer m.Close()
//	err = m.RunAll()
//
// Let, Read, Value, Grad and Gorgonia's solvers work as before. [Explain] says
// what the compiler makes of a graph without running it, and [Optimize] returns
// a fused graph for a machine of your own.
package fusegraph
