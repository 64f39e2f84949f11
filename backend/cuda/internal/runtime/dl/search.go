package dl

import (
	"context"
	"iter"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"
)

// pathVariable lists folders, separated as in PATH, that are searched first.
const pathVariable = "FUSEGRAPH_CUDA_PATH"

// layouts are the places, under a root, where toolkits, conda and pip put libraries.
var layouts = []string{
	".", "lib64", "lib", "targets/*/lib",
	"nvidia/*/lib", "lib/python3*/site-packages/nvidia/*/lib",
}

// searchOrder yields roots in groups, most deliberate first. The root "" stands
// for the system's loader. That offers one file of each name, so its usual folders
// are listed too. Python is only started if nothing else has the library.
func (s Spec) searchOrder(yield func(roots []string) bool) {
	_ = yield(fromEnv(pathVariable)) &&
		yield([]string{""}) &&
		yield(fromEnv("LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX", "VIRTUAL_ENV")) &&
		yield(systemRoots()) &&
		!s.System && yield(pythonRoots())
}

// candidates yields the paths worth opening, best first.
func candidates(s Spec) iter.Seq[string] {
	return func(yield func(string) bool) {
		for roots := range s.searchOrder {
			for _, root := range roots {
				for _, file := range s.Files {
					for _, path := range under(root, file) {
						if !yield(path) {
							return
						}
					}
				}
			}
		}
	}
}

func under(root, file string) []string {
	if root == "" {
		return []string{file}
	}
	var paths []string
	for _, layout := range layouts {
		paths = append(paths, glob(root, filepath.Join(layout, file))...)
	}
	return paths
}

// glob matches pattern under dir, whose own name is taken literally.
func glob(dir, pattern string) []string {
	literal := strings.NewReplacer("*", "[*]", "?", "[?]", "[", "[[]").Replace(dir)
	paths, _ := filepath.Glob(filepath.Join(literal, pattern)) // fails only on a malformed pattern
	return paths
}

// fromEnv makes each folder absolute, since the loader searches for a bare name elsewhere.
func fromEnv(names ...string) []string {
	var roots []string
	for _, name := range names {
		for _, root := range filepath.SplitList(os.Getenv(name)) {
			if abs, err := filepath.Abs(root); root != "" && err == nil {
				roots = append(roots, abs)
			}
		}
	}
	return roots
}

func systemRoots() []string {
	versions := glob("/usr/local", "cuda-1[23]*")
	slices.Reverse(versions)
	return slices.Concat([]string{"/usr/local/cuda"}, versions, []string{"/opt/cuda", "/usr/local/nvidia", "/usr/lib/wsl", "/usr/lib64"},
		glob("/usr/lib", "*-linux-gnu"))
}

// listPackageFolders leaves out the working directory, which python -c puts first.
const listPackageFolders = `import sys; print("\n".join([p for p in sys.path if p] + [sys.prefix]))`

// pythonRoots asks the Python on PATH where its packages are: a shim or a
// wrapper script does not show that by its own location.
var pythonRoots = sync.OnceValue(func() []string {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	for _, python := range []string{"python3", "python"} {
		if out, err := exec.CommandContext(ctx, python, "-c", listPackageFolders).Output(); err == nil {
			return slices.DeleteFunc(strings.Split(string(out), "\n"), func(p string) bool { return !filepath.IsAbs(p) })
		}
	}
	return nil
})

// loadNeighbours opens the files beside path that match pattern, so that the
// library finds them by name even where its folder is on no search path.
func loadNeighbours(path, pattern string) {
	if pattern == "" {
		return
	}
	for _, neighbour := range glob(filepath.Dir(path), pattern) {
		_, _ = open(neighbour) // if it was needed, the library says so when it is used
	}
}
