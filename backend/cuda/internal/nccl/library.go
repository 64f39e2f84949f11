package nccl

import (
	"fmt"
	"sync"
	"unsafe"

	"github.com/fusegraph/fusegraph/backend/cuda/internal/dl"
)

var api struct {
	version, errorString, lastError, asyncError        dl.Func
	uniqueID, initRank, split, abort, destroy          dl.Func
	allReduce, allGather, reduceScatter, send, receive dl.Func
	groupStart, groupEnd, flush                        dl.Func
}

var libraryPath string

var load = sync.OnceValue(func() error {
	lib, err := dl.Open(dl.Spec{
		Title: "NCCL", Files: []string{"libnccl.so.2"},
		Install: "Install version 2.23 or later, as with `pip install nvidia-nccl-cu12` or `conda install -c conda-forge nccl`",
	})
	if err != nil {
		return err
	}
	libraryPath = lib.Path
	return lib.Bind(map[string]*dl.Func{
		"ncclGetVersion":        &api.version,
		"ncclGetErrorString":    &api.errorString,
		"ncclGetLastError":      &api.lastError,
		"ncclCommGetAsyncError": &api.asyncError,
		"ncclGetUniqueId":       &api.uniqueID,
		// ncclCommInitRank takes the id by value, which a call with integer arguments cannot pass.
		"ncclCommInitRankScalable": &api.initRank,
		"ncclCommSplit":            &api.split,
		"ncclCommAbort":            &api.abort,
		"ncclCommDestroy":          &api.destroy,
		"ncclAllReduce":            &api.allReduce,
		"ncclAllGather":            &api.allGather,
		"ncclReduceScatter":        &api.reduceScatter,
		"ncclSend":                 &api.send,
		"ncclRecv":                 &api.receive,
		"ncclGroupStart":           &api.groupStart,
		"ncclGroupEnd":             &api.groupEnd,
		"fflush":                   &api.flush, // of the C library that NCCL links
	})
})

// Version says which library was found.
func Version() (string, error) {
	if err := load(); err != nil {
		return "", err
	}
	var v int32
	err := call(&api.version, uintptr(unsafe.Pointer(&v)))
	return fmt.Sprintf("%d.%d.%d, %s", v/10000, v/100%100, v%100, libraryPath), err
}

// flushLog writes out what NCCL_DEBUG has left in C's buffers, which Go does not do at exit.
func flushLog() { api.flush.Call(0) }

// failure describes an ncclResult_t other than success.
func failure(code int32) error {
	flushLog()
	text := dl.GoString(api.errorString.Call(uintptr(code)))
	if last := dl.GoString(api.lastError.Call(0)); last != "" {
		text += ": " + last
	}
	return fmt.Errorf("NCCL error %d, %s", code, text)
}

//go:uintptrescapes
func call(f *dl.Func, args ...uintptr) error {
	if code := int32(f.Call(args...)); code != 0 {
		return fmt.Errorf("%s: %w", f.Name, failure(code))
	}
	return nil
}
