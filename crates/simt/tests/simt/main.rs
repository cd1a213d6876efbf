mod build;
mod print;
