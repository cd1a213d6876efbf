mod build;
mod faults;
mod launch;
mod pipeline;
mod print;
mod tensors;
mod threads;
